"""Language models in Flax NNX. A model is handed its attention function, and knows nothing of the layout."""

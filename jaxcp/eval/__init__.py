"""What users run after training: loss by position, retrieval tasks, and a comparison with transformers."""

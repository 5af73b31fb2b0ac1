"""What users run after training: loss by position, passkey retrieval, and a comparison with transformers."""

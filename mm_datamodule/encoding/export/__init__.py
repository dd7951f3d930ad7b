"""The processor and the chat template that are saved with a trained model."""

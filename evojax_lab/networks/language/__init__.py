"""Pretrained language models, from the files that Hugging Face's libraries write."""

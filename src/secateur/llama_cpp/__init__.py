"""GGUF files, and the programs of llama.cpp that run them."""

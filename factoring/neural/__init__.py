"""Networks built for the hierarchy: trained in JAX, compressed, and exported to ONNX."""

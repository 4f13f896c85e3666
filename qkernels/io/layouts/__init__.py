"""Other tools' layouts, one to a file: what their configs mean, and how their tensors hold a layer."""

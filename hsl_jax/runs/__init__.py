"""The host side of training: the driver loop, resource estimates and loggers."""

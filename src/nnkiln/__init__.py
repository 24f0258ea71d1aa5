"""nnkiln compiles TFLite and Circle models to code made for that model and that machine."""

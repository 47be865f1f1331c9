def hide_progress_bars() -> None:
    """The libraries' own, which would run through ours. A program that calls the Python API keeps them."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()

"""Publishing from several ranks of one trainer, none of which holds the whole model."""

"""The experiments of Weilbach et al. (2020). Each module that has a `main` is one command."""

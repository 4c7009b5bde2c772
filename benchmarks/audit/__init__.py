"""Is an answer right whenever its verdict is `ok`? Generated models, each row held against its exact posterior."""

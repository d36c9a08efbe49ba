import click

scopes_option = click.option(
    "--scopes",
    multiple=True,
    callback=lambda ctx, option, given: " ".join(given).replace(",", " ").strip() or None,
    help="The scopes to grant the local client, separated by spaces or commas.",
)

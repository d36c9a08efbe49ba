from typing import TYPE_CHECKING, Any

import click
import msgspec

from merganser import schema

if TYPE_CHECKING:
    from merganser.testing import AsyncClient

_HEADINGS = {
    "tools": "Tools",
    "resources": "Resources",
    "resourceTemplates": "Resource templates",
    "prompts": "Prompts",
}


@click.command("list")
@click.argument("target")
@click.option("--json", "as_json", is_flag=True, help="Print them as clients get them.")
def list_offers(target: str, as_json: bool) -> None:
    """Show the tools, resources and prompts of TARGET."""
    from merganser.cli.terminal import with_client

    offers = with_client(target, None, _collect)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(offers)))
        return
    table = click.HelpFormatter()
    for key, items in offers.items():
        if items:
            with table.section(_HEADINGS[key]):
                rows = [(_usage(item), (item.description or "").split("\n\n")[0]) for item in items]
                table.write_dl(rows, col_max=36)
    click.echo(table.getvalue().rstrip() or "Nothing is registered.")


async def _collect(client: "AsyncClient") -> dict[str, list[Any]]:
    return {
        "tools": await client.list_tools(),
        "resources": await client.list_resources(),
        "resourceTemplates": await client.list_resource_templates(),
        "prompts": await client.list_prompts(),
    }


def _usage(
    item: schema.Tool | schema.PromptInfo | schema.Resource | schema.ResourceTemplate,
) -> str:
    match item:
        case schema.ResourceInfo():
            return item.uri
        case schema.ResourceTemplateInfo():
            return item.uriTemplate
        case schema.ToolInfo():
            names = list(item.inputSchema.get("properties", ()))
            required = item.inputSchema.get("required", ())
        case _:
            names = [argument.name for argument in item.arguments or ()]
            required = [argument.name for argument in item.arguments or () if argument.required]
    return f"{item.name}({', '.join(name if name in required else f'{name}?' for name in names)})"

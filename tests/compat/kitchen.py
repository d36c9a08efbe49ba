"""Classes for Duck. Only the merganser import would differ there."""

import asyncio

from merganser import AuthResult, MCPView, prompt, resource, resource_template, tool


class Pantry(MCPView):
    name = "pantry"

    @tool(description="Scale a quantity")
    async def scale(self, grams: int, factor: int = 2):
        return grams * factor

    @tool()
    async def staple(self):
        return "rice"

    @tool()
    async def retired(self):
        return "lard"


class Kitchen(Pantry):
    name = "kitchen"
    version = "3.0.0"
    sse = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.basket = []

    async def authenticate(self):
        token = self.request.get_header("authorization")
        self.cook = self.request.get_header("x-cook", "nobody")
        if token == "Bearer banned":
            return AuthResult.deny()
        return AuthResult(scopes={"chef"} if token == "Bearer chef" else [])

    @tool()
    async def staple(self):
        """What we always have.

        Returns:
            Its name.
        """
        return f"{await super().staple()} and beans"

    async def retired(self):
        return "not a tool any more"

    @tool(name="pick", description="Fill the basket")
    async def pick_one(self, item: str):
        self.basket.append(item)
        await asyncio.sleep(0.05)
        return " ".join([self.cook, *self.basket])

    @tool(description="Lists of both kinds")
    async def menu(self, as_content: bool):
        return [{"type": "text", "text": "soup"}] if as_content else [{"dish": "soup"}]

    @tool(description="Chefs only", scopes=["chef"])
    async def flambe(self):
        return " ".join(self.granted_scopes)

    @tool(description="Count visits")
    async def visit(self):
        state = self.persistent_state
        state.visits = getattr(state, "visits", 0) + 1
        return state.visits

    @tool(description="The session")
    async def table(self):
        return str(self.session_id)

    @tool(description="Ring now")
    async def ring(self):
        await self.notify("notifications/bell", {"times": 1})
        await self.capabilities.notifications.notify("notifications/bell", {"times": 2})
        return "rung"

    @tool(description="Ring after the reply")
    async def set_timer(self):
        async def later():
            await asyncio.sleep(0.05)
            await self.notify("notifications/message", {"message": "ready"})

        self.persistent_state.timer = asyncio.create_task(later())
        return "set"

    @tool(description="Ask all three ways")
    async def plan(self):
        order = await self.capabilities.elicitation.create(
            message="Which dish?",
            requested_schema={"type": "object", "properties": {"dish": {"type": "string"}}},
        )
        idea = await self.capabilities.sampling.create_message(
            messages=[{"role": "user", "content": {"type": "text", "text": "A side?"}}],
            max_tokens=9,
            system_prompt="Be brief",
        )
        roots = await self.capabilities.roots.list_roots()
        return {"order": order, "idea": idea["content"]["text"], "root": roots[0]["uri"]}

    @tool(description="Any request")
    async def knock(self):
        return await self.capabilities.server.send_request("ping")

    @resource(uri="kitchen://oven", name="Oven", mime_type="application/json")
    async def oven(self):
        return {"hot": True}

    @resource_template(uri_template="recipes:///{dish}", name="Recipe", description="One recipe")
    async def recipe(self, dish: str):
        return f"Cook the {dish}"

    @prompt(name="taste", description="Judge a dish")
    async def taste_prompt(self, dish: str):
        return [{"role": "user", "content": {"type": "text", "text": f"Taste {dish}"}}]

    @prompt()
    async def greet(self):
        return "Welcome"

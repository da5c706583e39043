"""Call tools and get structured output from LangChain, with a pack that knows the jargon.

pip install ".[serve]" langchain-openai
printf 'term,definition\\nKestrel,the billing service\\nOsprey,the search service\\n' > glossary.csv
sidevocab init HuggingFaceTB/SmolLM2-1.7B-Instruct --terms glossary.csv --out packs/office
sidevocab serve packs/office
python examples/langchain_agent.py http://127.0.0.1:8000/v1
"""

import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

Service = Literal["search", "billing", "email"]


@tool
def get_status(service: Service) -> str:
    """Get the current status of a service."""
    return f"The {service} service has been down since 9:40."


class Ticket(BaseModel):
    service: Service
    is_urgent: bool


llm = ChatOpenAI(model="office", base_url=sys.argv[1], api_key="none", temperature=0, max_tokens=60)

agent, messages = llm.bind_tools([get_status]), [HumanMessage("What is the status of Kestrel?")]
reply = agent.invoke(messages)
print([(call["name"], call["args"]) for call in reply.tool_calls])
messages += [reply, *map(get_status.invoke, reply.tool_calls)]
print(agent.invoke(messages).content)

print(llm.with_structured_output(Ticket).invoke("File a ticket: Kestrel is down, fix it now!"))

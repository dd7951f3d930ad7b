"""A template's attribute checks are remembered for speed, and must still give the sandbox's verdicts."""

import pytest

from mm_datamodule.encoding.text.template import Template
from mm_datamodule.errors import BadSampleError
from mm_datamodule.types.conversation import Message
from tests import tiny


@pytest.mark.parametrize("expression", ["messages.pop()", "messages[0].update(role='a')", "messages.__class__.mro()"])
def test_the_sandbox_refuses_in_every_render_what_it_refuses_in_the_first(expression):
    source = "{{ messages[0].role.upper() }}{% if add_generation_prompt %}{{ " + expression + " }}{% endif %}"
    template, messages = Template(source, tiny.build("qwen2")[1], {}), [Message("user", ("Q",))]
    for _ in range(2):
        assert template.render(messages, False, form="strings") == "USER"
        with pytest.raises(BadSampleError, match="unsafe"):
            template.render(messages, True, form="strings")

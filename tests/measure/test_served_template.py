"""An attached server renders a live model's prompts with its own chat template."""

from rig.measure.engines.kinds.vllm import VllmEngine


def test_a_template_that_drops_tool_calls_must_be_mended_on_the_server(on_fake, monkeypatch):
    def only_content(engine, messages, tools):
        return "".join(message["content"] for message in messages)

    monkeypatch.setattr(VllmEngine, "prompt_text", only_content)
    ran = on_fake("--set", "agent={sandbox: none}", "--chat-template", "chatml.jinja")
    assert (ran.status, "drops tool calls" in ran.err) == (2, True)
    assert "Start the server with" in ran.err and "--chat-template chatml.jinja" not in ran.err

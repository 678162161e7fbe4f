"""A model directory's README.md. It contains no document and no path, so it can be published with the model."""

import re

import jinja2

from hgclr_dist.artifacts.model_metadata import ModelMetadata


def render_model_card(metadata: ModelMetadata, encoder_name: str) -> str:
    """Return the Markdown of a model card."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hgclr_dist.artifacts", ""),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    template = environment.get_template("model_card.md.jinja")
    return template.render(metadata=metadata, encoder_name=re.sub(r"[^\w./-]", "", encoder_name))

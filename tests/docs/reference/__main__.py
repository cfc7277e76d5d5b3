from tests.docs.reference import RENDERERS

for page, render in RENDERERS.items():
    page.write_text(render())

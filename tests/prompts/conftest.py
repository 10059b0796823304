import pytest

from specpipe.prompts.conversation import read_file
from specpipe.prompts.records import RecordParser
from specpipe.prompts.template import PromptTemplate


@pytest.fixture(scope="session")
def read_content(tmp_path_factory):
    """Return a function that writes a prompts file, and reads its conversations."""
    directory = tmp_path_factory.mktemp("prompts")

    def write_and_read(name, content, template=None, limit=None, **options):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(directory / name, RecordParser(template and PromptTemplate(template), **options), limit)

    return write_and_read

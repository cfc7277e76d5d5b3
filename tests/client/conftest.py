import pytest

from meshplan._cli.main import main


@pytest.fixture
def command(capsys):
    """Runs `meshplan` in this process, which has already paid for importing torch.

    It returns the exit status, the output and the errors.
    """

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run

import pytest
import typer

from marglik.cli.app import app, main


def test_parse_args_rejects_every_repeated_single_value_flag():
    checked = []
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            if isinstance(option, typer.core.TyperOption) and not (
                option.multiple or option.is_flag
            ):
                flag = option.opts[0]
                with pytest.raises(Exception, match=f"{flag} takes one value, but was given 2"):
                    command.make_context(name, [flag, *["2"] * option.nargs] * 2)
                checked.append((name, flag))
    assert ("ttest", "--t") in checked


@pytest.mark.parametrize(
    ("line", "expected_status"),
    [
        ("ttest --t 2.3 --t 1.9 --n 40 --n 38", 2),
        ("ttest --t 2.3 --n 40 --n 38 --json --json", 0),
    ],
)
def test_main_accepts_repeated_lists_and_switches_only(line, expected_status):
    assert main(line.split()) == expected_status


def test_main_rejects_a_switch_with_its_negation(capsys):
    assert main(["evidence", "model.py", "--progress", "--no-progress"]) == 2
    assert "--progress/--no-progress takes one value" in capsys.readouterr().err

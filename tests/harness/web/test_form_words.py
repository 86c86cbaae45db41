from envusers.core.settings import WEB_OPTIONS, Settings
from envusers.harness.web.form_words import in_the_forms_words


def test_a_message_names_fields_and_says_which_options_have_none():
    assert in_the_forms_words("lower -u or --think-max, or add --processes 2") == (
        'lower "Number of users" or "Think Max", or add --processes 2 '
        "(The form has no field for --processes: use the command line.)"
    )


def test_no_field_of_the_form_takes_a_file_a_command_or_an_address():
    risky = ("PATH", "FILE", "DIR", "CMD", "ARGS", "URL", "PID", "SPEC", "JSON")
    # The first is a path within a record, and the second is refused in the form if it names a file.
    assert {name for name in WEB_OPTIONS if Settings.declared(name)["metavar"] in risky} == {"reward_field", "think"}

"""Commands that crash on purpose."""

from helpers import python


def main_with(change, *arguments):
    """Runs the real entry point after `change`, and gives its stdout and stderr, and then its exit code."""
    return python(f"""
        import subprocess, sys
        script = {change + "; from tensoracle_cli.cli.main import main; main()"!r}
        print(subprocess.run([sys.executable, "-c", script, *{arguments!r}], stderr=subprocess.STDOUT).returncode)
    """)

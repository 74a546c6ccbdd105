"""A document's cases as JUnit XML. What was not judged is skipped, and never shown as a pass."""

from xml.etree import ElementTree

from tensoracle_cli.cli.reports.document import Document, printable


def render(document: Document) -> str:
    statuses = [case.status for case in document.cases]
    counts = {
        "tests": str(len(statuses)),
        "failures": str(statuses.count("failed")),
        "errors": str(statuses.count("error")),
        "skipped": str(statuses.count("skipped") + statuses.count("reported")),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=printable(document.title))
    for case in document.cases:
        element = ElementTree.SubElement(suite, "testcase", classname=printable(case.group), name=printable(case.name))
        if case.status != "passed":
            kind = {"failed": "failure", "error": "error"}.get(case.status, "skipped")
            result = ElementTree.SubElement(element, kind, message=printable(case.message))
            if kind != "skipped":  # GitLab shows the body, and not the message.
                result.text = "\n".join(map(printable, filter(None, (case.message, case.details, *case.advice))))
        ElementTree.SubElement(element, "system-out").text = printable(case.details)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.load import checked_uri, with_overrides
from clickrank.pipeline.drafting.draft import draft
from clickrank.pipeline.errors import UserError


def main(log: str, label: str, to: str, overrides: list[str], force: bool) -> None:
    target = checked_uri(to)
    if not force and storage.find(target):
        raise UserError(f"{to} exists. Name another with --to, or add --force.")
    text = draft(checked_uri(log), label, with_overrides(FileFormat(), overrides)).to_yaml()
    storage.write(target, [text.encode()])
    print(f"{text}\nWrote {to}. Next: clickrank run {to}")

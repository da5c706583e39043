from sidevocab.cli.display import save_and_report
from sidevocab.cli.options import (
    AccountFile,
    Decomposition,
    Encoding,
    InitializerName,
    ModelName,
    Out,
    Overwrite,
    TableKind,
    TermsFile,
    check_outputs,
    load_base,
)
from sidevocab.inputs.term_lists import read_terms


def init(
    model: ModelName,
    terms: TermsFile,
    out: Out,
    initializer: InitializerName = "auto",
    decomposition: Decomposition = None,
    table: TableKind = "full",
    encoding: Encoding = "utf-8",
    account: AccountFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Make an untrained pack from a list of terms."""
    from sidevocab.pack import Pack

    check_outputs(out, account, overwrite=overwrite)
    listed = read_terms(terms, encoding=encoding)
    base = load_base(model, needs_head=False)
    pack = Pack.from_terms(
        *base, listed, initializer=initializer, table=table, decomposition=decomposition
    )
    save_and_report(pack, out, account, overwrite=overwrite)

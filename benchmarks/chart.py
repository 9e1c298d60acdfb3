"""Draw docs/speed.svg from the table of compressed products in docs/benchmarks.md."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
    header = next(row for row in table if "Dense fp32" in row)
    rows = [dict(zip(header, row, strict=True)) for row in table if " × " in row[0]]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, axes = pyplot.subplots(figsize=(6.4, 3), layout="constrained")
    for offset, matrix in zip((-0.2, 0.2), dict.fromkeys(r["Matrix"] for r in rows), strict=True):
        own = [row for row in rows if row["Matrix"] == matrix]
        speeds = [float(row["Speed"].rstrip("×")) for row in own]
        bars = axes.bar([place + offset for place in range(len(own))], speeds, 0.4, label=matrix)
        axes.bar_label(bars, fmt="%.1f×")
        axes.set_xticks(range(len(own)), [row["Tokens"] for row in own])
    axes.axhline(1, color="grey", linewidth=1, linestyle="--", label="dense")
    axes.set(xlabel="Tokens", ylabel="Speed against dense", title="Compressed products on a CPU")
    axes.margins(y=0.12)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

"""Sums in words, of unequal lengths, for the scripts beside this file."""

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = [*NUMBERS, "plus", "is"]


def sums(count, start=0):
    """Each has a prompt, its last digit as the right answer, and a wrong one."""
    rows = []
    for index in range(start, start + count):
        terms = [(3 * index + 7 * place + index // 10) % 10 for place in range(2 + index % 4)]
        prompt = " plus ".join(NUMBERS[term] for term in terms) + " is"
        right, wrong = (" " + NUMBERS[(sum(terms) + error) % 10] for error in (0, 1 + index % 9))
        rows.append({"prompt": prompt, "chosen": right, "rejected": wrong})
    return rows


def sentences(count, start=0):
    return [row["prompt"] + row["chosen"] for row in sums(count, start)]

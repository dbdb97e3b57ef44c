"""The textbook edit distance, to check error rates against."""


def distance(reference, found):
    row = list(range(len(reference) + 1))
    for i, symbol in enumerate(found, 1):
        above, row = row, [i]
        for j, expected in enumerate(reference):
            row.append(min(above[j] + (symbol != expected), above[j + 1] + 1, row[j] + 1))
    return row[-1]

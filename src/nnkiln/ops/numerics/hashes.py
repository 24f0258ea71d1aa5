"""Hash functions over 64-bit words, written once for int64 arrays and for the compiler's expressions.

Both wrap, so only a right shift needs care: it must not drag the sign along.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Word: TypeAlias = Any
Fetch: TypeAlias = Callable[[int, int], Word]  # the little-endian number in so many bytes from an offset on

LOW_HALF = 0xFFFFFFFF


def _signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def shift_right(word: Word, amount: int) -> Word:
    return word >> amount & (1 << 64 - amount) - 1


def philox(block: Word, key: Word, stream: Word) -> list[Word]:
    """The four 32-bit numbers of a block of Philox-4×32 with ten rounds (Salmon and others, 2011)."""
    a, b, c, d = block & LOW_HALF, shift_right(block, 32), stream & LOW_HALF, shift_right(stream, 32)
    for step in range(10):
        low_key, high_key = key + step * 0x9E3779B9 & LOW_HALF, (key >> 32) + step * 0xBB67AE85 & LOW_HALF
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = shift_right(second, 32) ^ b ^ low_key, shift_right(first, 32) ^ d ^ high_key
        b, d = second & LOW_HALF, first & LOW_HALF
    return [a, b, c, d]


_K0, _K1, _K2 = map(_signed, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))


def _rotate(word: Word, amount: int) -> Word:
    return shift_right(word, amount) | word << 64 - amount


def _fold(word: Word) -> Word:
    return word ^ shift_right(word, 47)


def _mix(u: Word, v: Word, factor: Word) -> Word:
    return _fold((_fold((u ^ v) * factor) ^ v) * factor) * factor


def fingerprint(fetch: Fetch, length: int) -> Word:
    """FarmHash's Fingerprint64 of a key of at least four bytes."""
    factor = _K2 + 2 * length
    if length < 8:
        return _mix((fetch(0, 4) << 3) + length, fetch(length - 4, 4), factor)
    if length > 64:
        return _long_fingerprint(fetch, length)
    head, tail = fetch(0, 8), fetch(length - 8, 8)
    if length <= 16:
        return _mix(_rotate(tail, 37) * factor + head + _K2, (_rotate(head + _K2, 25) + tail) * factor, factor)
    a, b, c = head * (_K1 if length <= 32 else _K2), fetch(8, 8), tail * factor
    outer = _rotate(a + b, 43) + _rotate(c, 30) + fetch(length - 16, 8) * _K2
    mixed = _mix(outer, a + _rotate(b + _K2, 18) + c, factor)
    if length <= 32:
        return mixed
    e, f = fetch(16, 8) * factor, fetch(24, 8)
    g, h = (outer + fetch(length - 32, 8)) * factor, (mixed + fetch(length - 24, 8)) * factor
    return _mix(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _absorb(words: list[Word], a: Word, b: Word) -> tuple[Word, Word]:
    begun = a + words[0]
    total = begun + words[1] + words[2]
    return total + words[3], _rotate(b + begun + words[3], 21) + _rotate(total, 44) + begun


def _long_fingerprint(fetch: Fetch, length: int) -> Word:
    """Seven words of state take in 64 bytes a round. The last round takes the last 64, and mixes harder."""
    zero = fetch(0, 8) & 0
    x, y = fetch(0, 8) + _signed(81 * _K2), zero + _signed(81 * _K1 + 113)
    z = _fold(y * _K2 + 113) * _K2
    v = w = zero, zero
    factor, weight = _K1, 1
    for offset in range(0, length, 64):
        if offset + 64 >= length:
            offset, factor, weight = length - 64, ((z & 0xFF) << 1) + _K1, 9
            lead = w[0] + (length - 1) % 64
            v, w = (v[0] + lead, v[1]), (v[0] + lead * 2, w[1])
        words = [fetch(offset + 8 * k, 8) for k in range(8)]
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v, w = _absorb(words[:4], v[1] * factor, x + w[0]), _absorb(words[4:], z + w[1], y + words[2])
        x, z = z, x
    return _mix(_mix(v[0], w[0], factor) + _fold(y) * _K0 + z, _mix(v[1], w[1], factor) + x, factor)

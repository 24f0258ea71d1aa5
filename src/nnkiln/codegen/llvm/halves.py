"""What LLVM calls where a CPU lacks an instruction.

The C library has most of them: memcpy, rintf, fmaf. The float16 conversions belong to a C compiler's own library, and
only to recent ones, so they are written here.
"""

from collections.abc import Mapping

HALF_CONVERSIONS = frozenset({"__extendhfsf2", "__extendhfdf2", "__truncsfhf2", "__truncdfhf2"})


def half_conversions(
    linkage: str = "", attributes: str = "nounwind", names: Mapping[str, str] = {}, half: str = "half"
) -> list[str]:
    """Their definitions, and what those need declared. `names` has any that the machine calls otherwise,
    and `half` is the type that it passes a float16 as.

    To narrow, add a power of two so large that the sum's last bit is the half's: the adder does the rounding.
    """
    name = {each: names.get(each, each) for each in HALF_CONVERSIONS}
    definitions = f"""
define {linkage} float @{name["__extendhfsf2"]}({half} %x) {attributes} {{
  %short = bitcast {half} %x to i16
  %bits = zext i16 %short to i32
  %magnitude = and i32 %bits, {0x7FFF}
  %shifted = shl i32 %magnitude, 13
  %is_special = icmp uge i32 %magnitude, {0x7C00}
  %bias = select i1 %is_special, i32 {255 - 31 << 23}, i32 {127 - 15 << 23}
  %normal = add i32 %shifted, %bias
  %steps = sitofp i32 %magnitude to float
  %tiny = fmul float %steps, {2.0**-24:.20e}
  %subnormal = bitcast float %tiny to i32
  %is_subnormal = icmp ult i32 %magnitude, {0x400}
  %positive = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %sign = and i32 %bits, {0x8000}
  %wide_sign = shl i32 %sign, 16
  %signed = or i32 %positive, %wide_sign
  %result = bitcast i32 %signed to float
  ret float %result
}}

define {linkage} double @{name["__extendhfdf2"]}({half} %x) {attributes} {{
  %single = call float @{name["__extendhfsf2"]}({half} %x)
  %result = fpext float %single to double
  ret double %result
}}

define {linkage} {half} @{name["__truncdfhf2"]}(double %x) {attributes} {{
  %bits = bitcast double %x to i64
  %magnitude = and i64 %bits, {(1 << 63) - 1}
  %bounded = call i64 @llvm.umin.i64(i64 %magnitude, i64 {1023 + 16 << 52})
  %own_exponent = lshr i64 %bounded, 52
  %exponent = call i64 @llvm.umax.i64(i64 %own_exponent, i64 {1023 - 14})
  %large_exponent = add i64 %exponent, {52 - 10}
  %large_bits = shl i64 %large_exponent, 52
  %large = bitcast i64 %large_bits to double
  %absolute = bitcast i64 %bounded to double
  %sum = fadd double %absolute, %large
  %sum_bits = bitcast double %sum to i64
  %steps = sub i64 %sum_bits, %large_bits
  %binade = sub i64 %exponent, {1023 - 14}
  %base = shl i64 %binade, 10
  %number = add i64 %base, %steps
  %is_nan = fcmp uno double %x, %x
  %positive = select i1 %is_nan, i64 {0x7E00}, i64 %number
  %top = lshr i64 %bits, 48
  %sign = and i64 %top, {0x8000}
  %signed = or i64 %positive, %sign
  %short = trunc i64 %signed to i16
  %result = bitcast i16 %short to {half}
  ret {half} %result
}}

define {linkage} {half} @{name["__truncsfhf2"]}(float %x) {attributes} {{
  %wide = fpext float %x to double
  %result = call {half} @{name["__truncdfhf2"]}(double %wide)
  ret {half} %result
}}
"""
    return [definitions, *(f"declare i64 @llvm.{extremum}.i64(i64, i64)" for extremum in ("umin", "umax"))]

"""Metal sources that several test files use."""

PRELUDE = "#include <metal_stdlib>\nusing namespace metal;\n"

FILL = f"""{PRELUDE}
kernel void fill(device float* out, constant float& value, uint i [[thread_position_in_grid]]) {{
  out[i] = value;
}}
"""

ADD = f"""{PRELUDE}
kernel void add(const device float* a [[buffer(0)]], const device float* b [[buffer(1)]],
                device float* out [[buffer(2)]], uint i [[thread_position_in_grid]]) {{
  out[i] = a[i] + b[i];
}}
"""

# As generated code does, both parts define one name, so they cannot be compiled together.
TWO = f"""{PRELUDE}
// Function: narrow
struct Step {{ float size; }};
[[kernel, max_total_threads_per_threadgroup(32)]] void narrow(
    device float* x [[buffer(0)]], uint i [[thread_position_in_grid]]) {{
  x[i] += 1.0f;
}}

// Function: wide
struct Step {{ float size; }};
kernel void wide(device float* x [[buffer(0)]], uint i [[thread_position_in_grid]]) {{
  x[i] *= 2.0f;
}}
"""

GEMM = f"""{PRELUDE}
kernel void gemm(const device half* a, const device half* b, device half* c,
                 uint2 group [[threadgroup_position_in_grid]],
                 uint2 at [[thread_position_in_threadgroup]]) {{
  threadgroup half tile_a[16][16];
  threadgroup half tile_b[16][16];
  uint row = group.y * 16 + at.y, column = group.x * 16 + at.x;
  float sum = 0;
  for (uint start = 0; start < 64; start += 16) {{
    tile_a[at.y][at.x] = a[row * 64 + start + at.x];
    tile_b[at.y][at.x] = b[(start + at.y) * 64 + column];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint k = 0; k < 16; ++k) sum += float(tile_a[at.y][k]) * float(tile_b[k][at.x]);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }}
  c[row * 64 + column] = half(sum);
}}
"""


def constant(before, value="VALUE"):
    """A kernel `get` that writes one number."""
    return f"{PRELUDE}{before}\nkernel void get(device float* out) {{ out[0] = {value}; }}\n"

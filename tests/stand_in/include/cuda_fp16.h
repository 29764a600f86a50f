#pragma once
using half = _Float16;
using __half = half;
struct __half2;
inline bool __hgt(half a, half b) { return a > b; }
inline bool __hlt(half a, half b) { return a < b; }

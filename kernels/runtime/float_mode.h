// A thread's floating-point mode: how it rounds, and whether it takes denormals for zero.
//
// TensorFlow's pools flush denormals, but a Session may run ops on the program's own thread, which keeps them. If
// a kernel's threads differed in this, its result would depend on which of them took which part.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tfbuild {

using FloatMode = std::uint64_t;

#if defined(__x86_64__)
inline FloatMode CurrentFloatMode() { return _mm_getcsr(); }
inline void SetFloatMode(FloatMode mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
constexpr FloatMode kFlushDenormals = 0x8040;
#else
inline FloatMode CurrentFloatMode() {
  FloatMode mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void SetFloatMode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
constexpr FloatMode kFlushDenormals = 1 << 24;
#endif

class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(FloatMode mode) : before_(CurrentFloatMode()) { SetFloatMode(mode); }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { SetFloatMode(before_); }

 private:
  const FloatMode before_;
};

}  // namespace tfbuild

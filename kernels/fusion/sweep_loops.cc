#include <cstring>

#include "fusion/function_loops.h"
#include "fusion/sweep.h"
#include "gemm/simd.h"

namespace tfbuild::fusion {
namespace {

using simd::Floats;
using simd::kLanes;
using simd::RoundUp;

// A register may be written one vector past its end.
Index RegisterFloats(const Sweep& sweep) { return sweep.geometry.BlockSize() + kWidestVector; }

// A worker's registers, and then its pointers: one for each slot, two more for each stream, one for each instruction.
Index WorkerBytes(const Sweep& sweep) {
  const Index pointers = sweep.registers + 3 * sweep.streams.size() + sweep.program.size();
  return sweep.registers * RegisterFloats(sweep) * sizeof(float) + RoundUp(pointers * sizeof(void*), 64);
}

void Fill(float* out, float value, Index count) {
  for (Index i = 0; i < count; i += kLanes) simd::Store(out + i, simd::Broadcast(value));
}

double Total(const float* values, Index count) {
  if (count < kLanes) {
    double total = 0;
    for (Index i = 0; i < count; ++i) total += values[i];
    return total;
  }
  Floats sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    TFBUILD_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += simd::Load(values + i + j * kLanes);
  }
  for (; i + kLanes <= count; i += kLanes) sums[0] += simd::Load(values + i);
  if (i < count) sums[1] += simd::LoadSome(values + i, count - i);
  const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double lanes[kLanes];
  TFBUILD_UNROLL
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = sum[lane];
  TFBUILD_UNROLL
  for (Index half = kLanes / 2; half > 0; half /= 2) {
    TFBUILD_UNROLL
    for (Index lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

void AddTo(double* __restrict totals, const float* __restrict values, Index count) {
  for (Index i = 0; i < count; ++i) totals[i] += values[i];
}

// One thread's run through one part.
class Interpreter {
 public:
  Interpreter(const Sweep& sweep, void* const* places, double* doubles, char* scratch, Index part)
      : sweep_(sweep), geometry_(sweep.geometry), places_(places), doubles_(doubles), part_(part) {
    float* registers = reinterpret_cast<float*>(scratch);
    slots_ = reinterpret_cast<char**>(registers + sweep.registers * RegisterFloats(sweep));
    tile_starts_ = slots_ + sweep.registers + sweep.streams.size();
    copied_from_ = tile_starts_ + sweep.streams.size();
    loops_ = reinterpret_cast<BlockLoop*>(copied_from_ + sweep.streams.size());
    for (int i = 0; i < sweep.registers; ++i) slots_[i] = scratch + i * RegisterFloats(sweep) * sizeof(float);
    std::fill_n(copied_from_, sweep.streams.size(), nullptr);
    for (size_t i = 0; i < sweep.program.size(); ++i) loops_[i] = LoopOf(sweep.program[i].function);
    for (const Sum& sum : sweep.sums) {
      const Sum::Share& share = sum.shares[part];
      std::fill_n(doubles + share.offset, share.end - share.begin, 0.0);
    }
  }

  void Run() {
    for (Index index = geometry_.FirstTile(part_); index < geometry_.FirstTile(part_ + 1); ++index) {
      tile_ = geometry_.TileAt(index);
      StartTile();
      for (Index row = 0; row < tile_.rows; row += geometry_.block_rows) {
        for (Index column = 0; column < tile_.columns; column += geometry_.block_columns) {
          RunBlock({row, column, std::min(geometry_.block_rows, tile_.rows - row),
                    std::min(geometry_.block_columns, tile_.columns - column)});
        }
      }
      FinishTile();
    }
  }

 private:
  struct Block {
    Index row, column;  // Within the tile.
    Index rows, columns;
  };

  float* Register(int slot) const { return reinterpret_cast<float*>(slots_[slot]); }

  double* TotalsOfTile(const Sum& sum) const {
    const Sum::Share& share = sum.shares[part_];
    return doubles_ + share.offset + (OffsetOf(tile_, sum.strides) - share.begin);
  }

  void StartTile() {
    for (size_t i = 0; i < sweep_.streams.size(); ++i) {
      const Stream& stream = sweep_.streams[i];
      tile_starts_[i] =
          static_cast<char*>(places_[stream.place]) + OffsetOf(tile_, stream.strides) * stream.element_bytes;
    }
    for (const Sum& sum : sweep_.sums) {
      if (sum.running >= 0) Fill(Register(sum.running), 0, geometry_.BlockSize());
    }
  }

  void FinishTile() {
    for (const Sum& sum : sweep_.sums) {
      if (sum.running < 0) continue;
      double* totals = TotalsOfTile(sum);
      const float* running = Register(sum.running);
      if (!sum.strides[0]) {
        *totals += Total(running, geometry_.BlockSize());
        continue;
      }
      for (Index row = 0; row < geometry_.block_rows; ++row)
        AddTo(totals, running + row * tile_.columns, tile_.columns);
    }
  }

  // Lays a broadcast array out as the block is.
  void Spread(const Stream& stream, const float* from, const Block& block) {
    float* out = Register(stream.copy);
    const Index columns = geometry_.block_columns;
    if (stream.strides[1]) {
      for (Index row = 0; row < block.rows; ++row) Fill(out + row * columns, from[row], columns);
    } else if (stream.strides[0]) {
      for (Index row = 0; row < geometry_.block_rows; ++row)
        std::memcpy(out + row * columns, from, columns * sizeof(float));
    } else {
      Fill(out, *from, geometry_.BlockSize());
    }
  }

  void AddBlock(const Sum& sum, const float* values, const Block& block) {
    const Index count = block.rows * block.columns;
    if (sum.running >= 0) return add_(Register(sum.running), Register(sum.running), values, values, count);
    double* totals = TotalsOfTile(sum) + block.row * sum.strides[1] + block.column * sum.strides[0];
    if (sum.strides[0]) return AddTo(totals, values, count);
    for (Index row = 0; row < block.rows; ++row) totals[row] += Total(values + row * block.columns, block.columns);
  }

  void RunBlock(const Block& block) {
    char** const slots = slots_;
    for (size_t i = 0; i < sweep_.streams.size(); ++i) {
      const Stream& stream = sweep_.streams[i];
      const Index offset = block.row * stream.strides[1] + block.column * stream.strides[0];
      char* start = tile_starts_[i] + offset * stream.element_bytes;
      if (stream.copy < 0) {
        slots[sweep_.registers + i] = start;
      } else if (copied_from_[i] != start) {
        copied_from_[i] = start;
        slots[sweep_.registers + i] = slots[stream.copy];
        Spread(stream, reinterpret_cast<const float*>(start), block);
      }
    }
    const Index count = block.rows * block.columns;
    const BlockLoop* loop = loops_;
    for (const Instruction& instruction : sweep_.program) {
      const auto& [a, b, c] = instruction.operands;
      if (instruction.is_sum) {
        AddBlock(sweep_.sums[instruction.result], Register(a), block);
      } else {
        (*loop)(slots[instruction.result], slots[a], slots[b], slots[c], count);
      }
      ++loop;
    }
  }

  const Sweep& sweep_;
  const Geometry& geometry_;
  void* const* const places_;
  double* const doubles_;
  const Index part_;
  const BlockLoop add_ = LoopOf(Function::kAdd);
  char **slots_, **tile_starts_, **copied_from_;
  BlockLoop* loops_;
  Tile tile_;
};

// Adds up the parts' shares, in the order of the parts.
void FinishSum(const Sum& sum, const double* doubles, float* out, Workers& workers) {
  constexpr Index kChunk = 512, kChunksPerPart = 128;
  const auto finish = [&](Index part, int) {
    const Index last = std::min(sum.size, (part + 1) * kChunksPerPart * kChunk);
    for (Index begin = part * kChunksPerPart * kChunk; begin < last; begin += kChunk) {
      const Index end = std::min(last, begin + kChunk);
      double totals[kChunk];
      std::fill_n(totals, end - begin, 0.0);
      for (const Sum::Share& share : sum.shares) {
        const Index from = std::max(begin, share.begin), to = std::min(end, share.end);
        const Index shift = share.offset - share.begin;
        for (Index i = from; i < to; ++i) totals[i - begin] += doubles[i + shift];
      }
      const double divisor = sum.divisor;
      for (Index i = begin; i < end; ++i) out[i] = totals[i - begin] / divisor;
    }
  };
  const Index parts = simd::DivideUp(sum.size, kChunksPerPart * kChunk);
  if (parts == 1) return finish(0, 0);
  workers.Run(parts, finish);
}

}  // namespace

std::size_t ScratchBytes(const Sweep& sweep, int threads) {
  return sweep.doubles * sizeof(double) + (sweep.geometry.parts == 1 ? 1 : threads) * WorkerBytes(sweep);
}

void RunSweep(const Sweep& sweep, void* const* places, void* scratch, Workers& workers) {
  double* doubles = static_cast<double*>(scratch);
  char* first_worker = reinterpret_cast<char*>(doubles + sweep.doubles);
  const auto run = [&](Index part, int worker) {
    Interpreter(sweep, places, doubles, first_worker + worker * WorkerBytes(sweep), part).Run();
  };
  if (sweep.geometry.parts == 1) {
    run(0, 0);
  } else {
    workers.Run(sweep.geometry.parts, run);
  }
  for (const Sum& sum : sweep.sums) FinishSum(sum, doubles, static_cast<float*>(places[sum.place]), workers);
}

}  // namespace tfbuild::fusion

// A strided matrix of any element type, and the fetching of one ahead of its use.
#pragma once

#include "cpu/simd.h"

#include "common/records.h"
#include "cpu/tasks.h"

namespace altopt {

struct MatrixView {
  char* data;
  int64_t dtype, rows, columns, row_stride, column_stride;

  static MatrixView of_stack(const Matrices& stack, int64_t index, const ProjectionShape& shape) {
    char* data = static_cast<char*>(stack.data) + index * stack.stack_stride * element_size(stack.dtype);
    return {data, stack.dtype, shape.rows, shape.columns, stack.row_stride, stack.column_stride};
  }

  static MatrixView of_contiguous_stack(const float* stack, int64_t index, int64_t rows, int64_t columns) {
    char* data = reinterpret_cast<char*>(const_cast<float*>(stack + index * rows * columns));
    return {data, kFloat32, rows, columns, columns, 1};
  }

  MatrixView transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  MatrixView part(Range down, Range across) const {
    if (!down.size || !across.size) return {data, dtype, 0, 0, row_stride, column_stride};
    const int64_t offset = down.begin * row_stride + across.begin * column_stride;
    return {data + offset * element_size(dtype), dtype, down.size, across.size, row_stride, column_stride};
  }

  bool is_column_major() const { return row_stride < column_stride; }

  template <class Element>
  Element* at(int64_t row, int64_t column) const {
    return reinterpret_cast<Element*>(data) + row * row_stride + column * column_stride;
  }
};

// Prefetches a matrix a few cache lines at a time, so that memory works while the product before it is computed.
class Lookahead {
 public:
  // `twin` is fetched too if it has the same layout.
  explicit Lookahead(MatrixView next, const MatrixView& twin = {}) {
    if (twin.data && twin.dtype == next.dtype && twin.row_stride == next.row_stride &&
        twin.column_stride == next.column_stride) {
      twin_distance_ = reinterpret_cast<uintptr_t>(twin.data) - reinterpret_cast<uintptr_t>(next.data);
    }
    if (next.is_column_major()) next = next.transposed();
    if (next.column_stride != 1) return;
    const int64_t size = element_size(next.dtype), width = next.columns * size;
    const bool gapless = next.row_stride == next.columns;
    lines_per_run_ = left_in_run_ = ceil_div(gapless ? width * next.rows : width, kCacheLine);
    skip_ = next.row_stride * size - lines_per_run_ * kCacheLine;
    at_ = reinterpret_cast<uintptr_t>(next.data);
    left_ = (gapless ? 1 : next.rows) * lines_per_run_;
  }

  // Spaces the lines evenly over this many calls of `advance`: in a burst they would stall the processor.
  void spread_over(int64_t turns) {
    credit_per_turn_ = ceil_div(left_ * kCreditPerLine, std::max<int64_t>(turns, 1));
  }

  ALTOPT_INLINE void advance() {
    for (credit_ += credit_per_turn_; credit_ >= kCreditPerLine && left_; credit_ -= kCreditPerLine, --left_) {
      prefetch(reinterpret_cast<const char*>(at_), 0);
      if (twin_distance_) prefetch(reinterpret_cast<const char*>(at_ + twin_distance_), 0);
      at_ += kCacheLine;
      if (--left_in_run_ == 0) {
        left_in_run_ = lines_per_run_;
        at_ += skip_;
      }
    }
  }

 private:
  static constexpr int64_t kCreditPerLine = 16;
  uintptr_t at_ = 0, twin_distance_ = 0;
  int64_t left_ = 0, left_in_run_ = 0, lines_per_run_ = 0, skip_ = 0, credit_ = 0, credit_per_turn_ = 0;
};

}  // namespace altopt

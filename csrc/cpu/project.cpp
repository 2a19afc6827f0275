// `low_rank ← grad · basis`, and the squared norms of the gradient's rows.
#include "cpu/product.h"

#include "common/operation.h"
#include "cpu/parallel.h"

namespace altopt {
namespace {

constexpr int64_t kTaskRows = 384;

struct ProjectTask {
  const ProjectRecord* job;
  int64_t matrix;
  Range rows;
};

ALTOPT_INLINE void write_tile(const Tile& tile, float* out, int64_t stride, int64_t rows, int64_t columns, bool add) {
  const int64_t vectors = columns / kLanes;
  for (int64_t row = 0; row < rows; ++row, out += stride) {
    for (int64_t vector = 0; vector < vectors; ++vector) {
      store(out + vector * kLanes, add ? load(out + vector * kLanes) + tile[row][vector] : tile[row][vector]);
    }
    for (int64_t column = vectors * kLanes; column < columns; ++column) {
      const float value = tile[row][vectors][column % kLanes];
      out[column] = add ? out[column] + value : value;
    }
  }
}

template <bool Paired>
void project_rows(const ProjectTask& task) {
  const ProjectRecord& job = *task.job;
  const int64_t columns = job.shape.columns, rank = job.shape.rank, rows = task.rows.size;
  const int64_t first_row = task.matrix * job.shape.rows + task.rows.begin;
  const MatrixView grad = MatrixView::of_stack(job.grad, task.matrix, job.shape).part(task.rows, {0, columns});
  const MatrixView basis = MatrixView::of_contiguous_stack(job.basis, task.matrix, columns, rank).transposed();
  float* low_rank = job.low_rank + first_row * rank;

  // The gradient goes by in blocks that are long the way it lies in memory, each fetched during the one before.
  const int64_t fitting = kPanelBytes / 4 * Panels<Paired>::kColumnsPerLine / rank / 32 * 32;
  const Pieces spans(columns, std::clamp<int64_t>(fitting, 64, grad.is_column_major() ? 128 : 1024), 32);
  const Pieces bands(rows, grad.is_column_major() ? kTaskRows : kLanes, kLanes);
  const int64_t basis_vectors = Panels<Paired>::vectors_for(rank, spans[0].size);
  Words* memory = panel_memory(basis_vectors + Panels<Paired>::vectors_for(bands[0].size, spans[0].size));
  Floats squares[kTaskRows / kLanes] = {};

  if (!columns) std::fill_n(low_rank, rows * rank, 0.0f);
  for (int64_t span = 0; span < spans.count(); ++span) {
    const auto packed_basis = pack<Paired>(basis.part({0, rank}, spans[span]), memory);
    for (int64_t index = 0; index < bands.count(); ++index) {
      const Range band = bands[index];
      Floats* band_squares = job.row_squares ? squares + band.begin / kLanes : nullptr;
      const auto packed = pack<Paired>(grad.part(band, spans[span]), memory + basis_vectors, band_squares);
      const bool last = index + 1 == bands.count();
      const MatrixView next = last ? grad.part(bands[0], spans[span + 1]) : grad.part(bands[index + 1], spans[span]);
      multiply(packed, packed_basis, Lookahead(next), [&](const Tile& tile, Range down, Range across) {
        write_tile(tile, low_rank + (band.begin + down.begin) * rank + across.begin, rank,
                   std::min(down.size, band.size - down.begin), std::min(across.size, rank - across.begin), span > 0);
      });
    }
  }
  if (job.row_squares) memcpy(job.row_squares + first_row, squares, rows * sizeof(float));
}

void project(const Call<ProjectRecord>& call) {
  std::vector<ProjectTask> tasks;
  int64_t elements = 0;
  for (const ProjectRecord* job = call.records; job < call.records + call.count; ++job) {
    const Pieces rows(job->shape.rows, kTaskRows, kLanes);
    for (int64_t matrix = 0; matrix < job->shape.stack; ++matrix) {
      for (int64_t piece = 0; piece < rows.count(); ++piece) tasks.push_back({job, matrix, rows[piece]});
    }
    elements += job->shape.stack * job->shape.rows * job->shape.columns;
  }
  parallel_for(tasks.size(), useful_threads(call.threads, elements), [&](int64_t index) {
    with_pairing(tasks[index].job->grad.dtype, [&](auto paired) { project_rows<paired.value>(tasks[index]); });
  });
}

ALTOPT_OPERATION(project, ProjectRecord);

}  // namespace
}  // namespace altopt

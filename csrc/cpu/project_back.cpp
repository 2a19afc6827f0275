// Moves a weight along `direction · basisᵀ + diag(row_scale) · grad`, each tile as soon as it is multiplied.
#include "cpu/product.h"

#include "common/operation.h"
#include "cpu/parallel.h"
#include "cpu/random_lanes.h"

namespace altopt {
namespace {

// One matrix of a job, turned so that the weight's rows run along memory. The product is `down · acrossᵀ`.
struct Update {
  MatrixView weight, grad, down, across;
  const float* scale;  // Null without a residual.
  bool scales_columns;
  uint32_t key, first_element, element_row_stride, element_column_stride;  // Of the random bits.
  Move move;

  Update(const ProjectBackRecord& job, int64_t matrix) {
    const auto [stack, rows, columns, rank] = job.shape;
    weight = MatrixView::of_stack(job.weight, matrix, job.shape);
    grad = job.row_scale ? MatrixView::of_stack(job.grad, matrix, job.shape) : MatrixView{};
    down = MatrixView::of_contiguous_stack(job.direction, matrix, rows, rank);
    across = MatrixView::of_contiguous_stack(job.basis, matrix, columns, rank);
    scale = job.row_scale ? job.row_scale + matrix * rows : nullptr;
    key = stream_key(job.seed.position, job.seed.step, kWeightRounding);
    first_element = job.seed.offset + matrix * rows * columns;
    element_row_stride = job.left ? 1 : columns;
    element_column_stride = job.left ? rows : 1;
    move = job.move;
    scales_columns = weight.is_column_major();
    if (scales_columns) {
      weight = weight.transposed();
      grad = grad.transposed();
      std::swap(down, across);
      std::swap(element_row_stride, element_column_stride);
    }
  }
};

// A tile's place in a matrix. At an edge or with gaps in the rows, it is worked on in a padded copy.
template <class Element>
class TileWindow {
 public:
  ALTOPT_INLINE TileWindow(const MatrixView& matrix, Range down, Range across)
      : data(matrix.at<Element>(down.begin, across.begin)), stride(matrix.row_stride) {
    if (matrix.column_stride == 1 && down.size == kLanes && across.size % kLanes == 0) return;
    data = padded_;
    stride = kTileWidth;
    std::fill_n(padded_, kLanes * kTileWidth, Element{});
    pair_up(matrix.part(down, across), [](Element& real, Element& copy) { copy = real; });
  }

  ALTOPT_INLINE void write_back(const MatrixView& matrix, Range down, Range across) {
    if (data == padded_) pair_up(matrix.part(down, across), [](Element& real, Element& copy) { real = copy; });
  }

  Element* data;
  int64_t stride;

 private:
  template <class Visit>
  __attribute__((noinline)) void pair_up(const MatrixView part, Visit visit) {
    for (int64_t row = 0; row < part.rows; ++row) {
      for (int64_t column = 0; column < part.columns; ++column) {
        visit(*part.at<Element>(row, column), padded_[row * kTileWidth + column]);
      }
    }
  }

  Element padded_[kLanes * kTileWidth];
};

template <class Grad>
void add_residual(const Update& update, Tile& tile, Range down, Range across) {
  const TileWindow<Grad> window(update.grad, down, across);
  const Range scaled = update.scales_columns ? across : down;
  const float* scale = update.scale + scaled.begin;
  float padded[kTileWidth];
  if (scaled.size % kLanes) {
    std::fill(std::copy_n(scale, scaled.size, padded), std::end(padded), 0.0f);
    scale = padded;
  }
  for (int64_t vector = 0; vector < ceil_div(across.size, kLanes); ++vector) {
    const auto add = [&](int row, Floats factor) {
      tile[row][vector] += factor * (factor != 0.0f ? load(window.data + row * window.stride + vector * kLanes) : 0.0f);
    };
    if (update.scales_columns) {
      const Floats factor = load(scale + vector * kLanes);
      ALTOPT_EACH(kLanes, row) add(row, factor);
    } else {
      ALTOPT_EACH(kLanes, row) add(row, broadcast(scale[row]));
    }
  }
}

template <class Weight>
void move_tile(const Update& update, const Tile& tile, Range down, Range across) {
  TileWindow<Weight> window(update.weight, down, across);
  const int64_t vectors = ceil_div(across.size, kLanes), stride = window.stride;
  const float lr = update.move.lr, keep = update.move.keep;
  const bool stochastic = update.move.stochastic;
  const uint32_t row_step = update.element_row_stride, column_step = update.element_column_stride;
  const Words corner = update.first_element + uint32_t(down.begin) * row_step +
                       (lane_indices() + uint32_t(across.begin)) * column_step;
  // Several rows are loaded before any is stored: rows a multiple of 4 KB apart look alike to the processor, which
  // would make each load wait for the store before it.
  constexpr int kRows = kLanes / 2;
  for (int first = 0; first < kLanes; first += kRows) {
    for (int64_t vector = 0; vector < vectors; ++vector) {
      Weight* weight = window.data + first * stride + vector * kLanes;
      RandomLanes noise(update.key, corner + (first * row_step + uint32_t(vector * kLanes) * column_step), row_step);
      Floats moved[kRows];
      ALTOPT_EACH(kRows, row) {
        moved[row] = moved_weight(load(weight + row * stride), tile[first + row][vector], lr, keep);
      }
      ALTOPT_EACH(kRows, row) store_weight(weight + row * stride, moved[row], stochastic, noise.next());
    }
  }
  window.write_back(update.weight, down, across);
}

struct BackTask {
  Update update;
  Range rows, columns;
};

template <bool Paired>
void move_block(const BackTask& task) {
  const Update& update = task.update;
  const Range rank{0, update.down.columns};
  const int64_t across_vectors = Panels<Paired>::vectors_for(task.columns.size, rank.size);
  Words* memory = panel_memory(across_vectors + Panels<Paired>::vectors_for(kLanes, rank.size));
  const auto packed_across = pack<Paired>(update.across.part(task.columns, rank), memory);
  const auto band_at = [&](int64_t row) { return Range{row, std::clamp<int64_t>(task.rows.end() - row, 0, kLanes)}; };

  for (Range band = band_at(task.rows.begin); band.size; band = band_at(band.end())) {
    const auto packed_down = pack<Paired>(update.down.part(band, rank), memory + across_vectors);
    const Range below = band_at(band.end());
    const Lookahead next(update.weight.part(below, task.columns), update.grad.part(below, task.columns));
    multiply(packed_down, packed_across, next, [&](Tile& tile, Range, Range padded) {
      const Range across{task.columns.begin + padded.begin, std::min(padded.size, task.columns.size - padded.begin)};
      if (update.scale) {
        with_dtype(update.grad.dtype, [&](auto grad) { add_residual<decltype(grad)>(update, tile, band, across); });
      }
      with_dtype(update.weight.dtype, [&](auto weight) { move_tile<decltype(weight)>(update, tile, band, across); });
    });
  }
}

void project_back(const Call<ProjectBackRecord>& call) {
  std::vector<BackTask> tasks;
  int64_t elements = 0;
  const int64_t task_rows = std::max(256, 2048 / call.threads / kLanes * kLanes);
  for (const ProjectBackRecord* job = call.records; job < call.records + call.count; ++job) {
    if (!job->shape.rows || !job->shape.columns) continue;
    const int64_t fitting = std::clamp<int64_t>(kPanelBytes / 4 / job->shape.rank / kTileWidth, 1, 1536 / kTileWidth);
    for (int64_t matrix = 0; matrix < job->shape.stack; ++matrix) {
      const Update update(*job, matrix);
      const Pieces rows(update.weight.rows, task_rows, kLanes);
      const Pieces columns(update.weight.columns, fitting * kTileWidth, kTileWidth);
      for (int64_t piece = 0; piece < rows.count() * columns.count(); ++piece) {
        tasks.push_back({update, rows[piece / columns.count()], columns[piece % columns.count()]});
      }
    }
    elements += job->shape.stack * job->shape.rows * job->shape.columns;
  }
  parallel_for(tasks.size(), useful_threads(call.threads, elements), [&](int64_t index) {
    with_pairing(tasks[index].update.weight.dtype, [&](auto paired) { move_block<paired.value>(tasks[index]); });
  });
}

ALTOPT_OPERATION(project_back, ProjectBackRecord);

}  // namespace
}  // namespace altopt

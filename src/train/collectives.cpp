#include "offgrid/train/collectives.h"

#include <algorithm>
#include <map>
#include <utility>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/saved.h"
#include "train/communicator.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Counts = std::vector<int64_t>;

// How many values go to each member, and come from each.
struct Messages {
  ProcessGroup group;
  Counts sent = Counts(group.size());
  Counts received = Counts(group.size());
};

// All but the sum are this between views and copies, which autograd knows.
struct Exchange : torch::autograd::Function<Exchange> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Messages& messages) {
    core::Saved<Messages>::put(context, messages);
    const std::shared_ptr<Communicator>& members = messages.group.communicator();
    return members == nullptr ? values.clone()
                              : members->exchange(values, messages.sent, messages.received);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Messages back = core::Saved<Messages>::get(context);
    std::swap(back.sent, back.received);
    return {apply(grads[0], back), Tensor()};
  }
};

struct Sum : torch::autograd::Function<Sum> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const ProcessGroup& group) {
    core::Saved<ProcessGroup>::put(context, group);
    return group.communicator() == nullptr ? x.clone() : group.communicator()->sum(x);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {apply(grads[0], core::Saved<ProcessGroup>::get(context)), Tensor()};
  }
};

int64_t axis_of(const char* op, const Tensor& x, int64_t dim) {
  TORCH_CHECK(dim >= -x.dim() && dim < x.dim(), op, ": x has no axis ", dim,
              ", since its shape is ", x.sizes());
  return dim < 0 ? dim + x.dim() : dim;
}

Counts resized(at::IntArrayRef sizes, int64_t dim, int64_t rows) {
  Counts shape = sizes.vec();
  shape[dim] = rows;
  return shape;
}

// The shape of all members' shares together.
Counts whole_shape(const char* op, const Tensor& x, int64_t dim, int64_t total,
                   const ProcessGroup& group) {
  const int64_t rows = group.share(total).size();
  TORCH_CHECK(x.size(dim) == rows, op, ": the share of rank ", group.rank(), " of ", group.size(),
              " in ", total, " rows is ", rows, ", but x has ", x.size(dim), " along axis ", dim);
  return resized(x.sizes(), dim, total);
}

// Gloo would leave the rest of a short message as it found it.
template <class... Words>
void check_agreement(const char* op, const ProcessGroup& group, const Tensor& x,
                     at::IntArrayRef shape, const Words&... words) {
  if (group.communicator() != nullptr) {
    const bool is_tracked = x.requires_grad() && at::GradMode::is_enabled();
    group.communicator()->check_agreement(c10::str(op, " on ", x.scalar_type(), " ", shape,
                                                   words..., is_tracked ? ", with" : ", without",
                                                   " a gradient"));
  }
}

int64_t row_values(const Tensor& x, int64_t dim) {
  return c10::multiply_integers(resized(x.sizes(), dim, 1));
}

// Rows that one member holds and another needs. `place` counts along the axis, without wrapping.
struct HaloPiece {
  int64_t place;
  Share rows;  // among the holder's
};

std::vector<HaloPiece> halo_pieces(const Share& holder, const Share& user, int64_t total,
                                   const Halo& halo) {
  std::vector<HaloPiece> pieces;
  const int64_t laps = halo.periodic ? 1 : 0;
  for (const Share& side : {Share{user.begin - std::min(halo.before, total), user.begin},
                            Share{user.end, user.end + std::min(halo.after, total)}}) {
    for (int64_t lap = -laps; lap <= laps; ++lap) {
      const int64_t first = holder.begin + lap * total;
      const int64_t begin = std::max(side.begin, first);
      const int64_t end = std::min(side.end, first + holder.size());
      if (begin < end) {
        pieces.push_back({begin, {begin - first, end - first}});
      }
    }
  }
  return pieces;
}

}  // namespace

Tensor all_reduce(const Tensor& x, const ProcessGroup& group) {
  check_agreement("all_reduce", group, x, x.sizes());
  return Sum::apply(x, group);
}

Tensor all_gather(const Tensor& x, int64_t dim, int64_t total, const ProcessGroup& group) {
  constexpr const char* kOp = "all_gather";
  dim = axis_of(kOp, x, dim);
  check_agreement(kOp, group, x, whole_shape(kOp, x, dim, total, group), " along axis ", dim);
  Messages messages{group};
  for (int64_t member = 0; member < group.size(); ++member) {
    messages.sent[member] = x.numel();
    messages.received[member] = group.share(total, member).size() * row_values(x, dim);
  }
  const Tensor rows = x.movedim(dim, 0);
  return Exchange::apply(rows.flatten().repeat({group.size()}), messages)
      .view(resized(rows.sizes(), 0, total))
      .movedim(0, dim)
      .contiguous();
}

Tensor reduce_scatter(const Tensor& x, int64_t dim, const ProcessGroup& group) {
  constexpr const char* kOp = "reduce_scatter";
  dim = axis_of(kOp, x, dim);
  check_agreement(kOp, group, x, x.sizes(), " along axis ", dim);
  const int64_t own = group.share(x.size(dim)).size();
  Messages messages{group};
  for (int64_t member = 0; member < group.size(); ++member) {
    messages.sent[member] = group.share(x.size(dim), member).size() * row_values(x, dim);
    messages.received[member] = own * row_values(x, dim);
  }
  const Tensor rows = x.movedim(dim, 0);
  return Exchange::apply(rows.flatten(), messages)
      .view({group.size(), messages.received.front()})
      .sum(0, /*keepdim=*/false, x.scalar_type())
      .view(resized(rows.sizes(), 0, own))
      .movedim(0, dim)
      .contiguous();
}

Tensor all_to_all(const Tensor& x, int64_t gather_dim, int64_t total, int64_t scatter_dim,
                  const ProcessGroup& group) {
  constexpr const char* kOp = "all_to_all";
  gather_dim = axis_of(kOp, x, gather_dim);
  scatter_dim = axis_of(kOp, x, scatter_dim);
  TORCH_CHECK(gather_dim != scatter_dim, kOp, ": gather_dim and scatter_dim are both ", gather_dim);
  check_agreement(kOp, group, x, whole_shape(kOp, x, gather_dim, total, group), " from axis ",
                  gather_dim, " to axis ", scatter_dim);
  const int64_t columns = x.size(scatter_dim);
  const Counts own = resized(x.sizes(), scatter_dim, group.share(columns).size());
  Messages messages{group};
  std::vector<Counts> shapes;
  for (int64_t member = 0; member < group.size(); ++member) {
    shapes.push_back(resized(own, gather_dim, group.share(total, member).size()));
    messages.sent[member] = group.share(columns, member).size() * row_values(x, scatter_dim);
    messages.received[member] = c10::multiply_integers(shapes.back());
  }
  // With the scattered axis first, each member's message is in one piece.
  std::vector<Tensor> parts = Exchange::apply(x.movedim(scatter_dim, 0).flatten(), messages)
                                  .split_with_sizes(messages.received);
  for (int64_t member = 0; member < group.size(); ++member) {
    Counts& shape = shapes[member];
    std::rotate(shape.begin(), shape.begin() + scatter_dim, shape.begin() + scatter_dim + 1);
    parts[member] = parts[member].view(shape).movedim(0, scatter_dim);
  }
  return at::cat(parts, gather_dim).contiguous();
}

Tensor halo_exchange(const Tensor& x, int64_t dim, int64_t total, const Halo& halo,
                     const ProcessGroup& group) {
  constexpr const char* kOp = "halo_exchange";
  dim = axis_of(kOp, x, dim);
  const Counts shape = whole_shape(kOp, x, dim, total, group);
  TORCH_CHECK(halo.before >= 0 && halo.after >= 0, kOp, ": a halo cannot have ",
              std::min(halo.before, halo.after), " rows");
  TORCH_CHECK(!halo.periodic || std::max(halo.before, halo.after) <= total, kOp,
              ": a periodic halo of ", std::max(halo.before, halo.after),
              " rows is longer than the axis, which has ", total);
  check_agreement(kOp, group, x, shape, " along axis ", dim, " for ", halo.before, " and ",
                  halo.after, halo.periodic ? " periodic rows" : " rows");
  const Tensor rows = x.movedim(dim, 0);
  const Share own = group.share(total);
  Messages messages{group};
  std::vector<Tensor> outgoing;
  Counts places;
  Counts lengths;
  for (int64_t member = 0; member < group.size(); ++member) {
    const Share other = group.share(total, member);
    for (const HaloPiece& piece : halo_pieces(own, other, total, halo)) {
      outgoing.push_back(rows.slice(0, piece.rows.begin, piece.rows.end));
      messages.sent[member] += outgoing.back().numel();
    }
    for (const HaloPiece& piece : halo_pieces(other, own, total, halo)) {
      places.push_back(piece.place);
      lengths.push_back(piece.rows.size());
      messages.received[member] += lengths.back() * row_values(x, dim);
    }
  }
  // A member that sends or gets nothing must still take part in the backward pass.
  const Tensor incoming =
      Exchange::apply((outgoing.empty() ? rows.slice(0, 0, 0) : at::cat(outgoing)).flatten(),
                      messages)
          .view(resized(rows.sizes(), 0, c10::sum_integers(lengths)))
          .movedim(0, dim);
  if (lengths.empty()) {
    return at::cat({x, incoming}, dim).contiguous();
  }
  std::multimap<int64_t, Tensor> by_place{{own.begin, x}};
  for (size_t i = 0; const Tensor& piece : incoming.split_with_sizes(lengths, dim)) {
    by_place.emplace(places[i++], piece);
  }
  std::vector<Tensor> parts;
  parts.reserve(by_place.size());
  for (const auto& [place, piece] : by_place) {
    parts.push_back(piece);
  }
  return at::cat(parts, dim).contiguous();
}

}  // namespace offgrid::train

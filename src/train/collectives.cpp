#include "offgrid/train/collectives.h"

#include <algorithm>
#include <functional>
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

// A collective is a linear map on all members' tensors together.
struct LinearMap {
  ProcessGroup group;
  std::string call;  // the same words on every member
  std::function<Tensor(const Tensor&)> apply;
  std::function<Tensor(const Tensor&)> adjoint;
};

// One node on every member, whatever its share, so that all order their backward passes alike.
// The second result is empty. It ties each derivative to the call before it, which must then run on
// all members, also on those whose own gradient does not depend on it.
struct Collective : torch::autograd::Function<Collective> {
  static Tensor run(const Tensor& x, const Tensor& tie, const LinearMap& map) {
    if (map.group.communicator() != nullptr) {
      const bool is_tracked =
          at::GradMode::is_enabled() && (x.requires_grad() || tie.requires_grad());
      map.group.communicator()->check_agreement(
          c10::str(map.call, is_tracked ? ", with" : ", without", " a gradient"));
    }
    return apply(x, tie, map).front();
  }

  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& /*tie*/,
                               const LinearMap& map) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor tie = at::empty({0}, x.options().dtype(at::kFloat));
    core::Saved<LinearMap>::put(context, map);
    context->save_for_backward({tie});
    return {map.apply(x).contiguous().detach(), tie};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    LinearMap back = core::Saved<LinearMap>::get(context);
    std::swap(back.apply, back.adjoint);
    back.call.insert(0, "the gradient of ");
    return {run(grads[0], context->get_saved_variables().front(), back), Tensor(), Tensor()};
  }
};

template <class... Words>
std::string call_of(const char* op, const Tensor& x, at::IntArrayRef shape, const Words&... words) {
  return c10::str(op, " on ", x.scalar_type(), " ", shape, words...);
}

// The number tells apart calls on equal shapes, should their gradients come in another order.
Tensor collective(const Tensor& x, LinearMap map) {
  if (map.group.communicator() != nullptr) {
    map.call += c10::str(" as call ", map.group.communicator()->count_call());
  }
  return Collective::run(x, at::empty({0}), map);
}

// How many values go to each member, and come from each.
struct Messages {
  [[nodiscard]] Tensor exchange(const Tensor& values) const {
    return group.communicator() == nullptr
               ? values.flatten().clone()
               : group.communicator()->exchange(values.flatten(), sent, received);
  }

  ProcessGroup group;
  Counts sent = Counts(group.size());
  Counts received = Counts(group.size());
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

int64_t row_values(const Tensor& x, int64_t dim) {
  return c10::multiply_integers(resized(x.sizes(), dim, 1));
}

Tensor gather_shares(const Tensor& x, int64_t dim, int64_t total, const ProcessGroup& group) {
  Messages messages{group};
  for (int64_t member = 0; member < group.size(); ++member) {
    messages.sent[member] = x.numel();
    messages.received[member] = group.share(total, member).size() * row_values(x, dim);
  }
  const Tensor rows = x.movedim(dim, 0);
  return messages.exchange(rows.flatten().repeat({group.size()}))
      .view(resized(rows.sizes(), 0, total))
      .movedim(0, dim);
}

Tensor sum_shares(const Tensor& x, int64_t dim, const ProcessGroup& group) {
  const int64_t own = group.share(x.size(dim)).size();
  Messages messages{group};
  for (int64_t member = 0; member < group.size(); ++member) {
    messages.sent[member] = group.share(x.size(dim), member).size() * row_values(x, dim);
    messages.received[member] = own * row_values(x, dim);
  }
  const Tensor rows = x.movedim(dim, 0);
  return messages.exchange(rows)
      .view({group.size(), messages.received.front()})
      .sum(0, /*keepdim=*/false, x.scalar_type())
      .view(resized(rows.sizes(), 0, own))
      .movedim(0, dim);
}

Tensor transpose_shares(const Tensor& x, int64_t gathered, int64_t total, int64_t scattered,
                        const ProcessGroup& group) {
  const int64_t columns = x.size(scattered);
  const Counts own = resized(x.sizes(), scattered, group.share(columns).size());
  Messages messages{group};
  std::vector<Counts> shapes;
  for (int64_t member = 0; member < group.size(); ++member) {
    shapes.push_back(resized(own, gathered, group.share(total, member).size()));
    messages.sent[member] = group.share(columns, member).size() * row_values(x, scattered);
    messages.received[member] = c10::multiply_integers(shapes.back());
  }
  // With the scattered axis first, each member's message is in one piece.
  std::vector<Tensor> parts =
      messages.exchange(x.movedim(scattered, 0)).split_with_sizes(messages.received);
  for (int64_t member = 0; member < group.size(); ++member) {
    Counts& shape = shapes[member];
    std::rotate(shape.begin(), shape.begin() + scattered, shape.begin() + scattered + 1);
    parts[member] = parts[member].view(shape).movedim(0, scattered);
  }
  return at::cat(parts, gathered);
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

// Where this member's messages lie along the axis: in its share, and in the share with its halo.
class HaloRoutes {
 public:
  HaloRoutes(const Tensor& x, int64_t dim, int64_t total, const Halo& halo,
             const ProcessGroup& group)
      : dim_(dim), messages_{group} {
    const Share own = group.share(total);
    const int64_t before = halo.periodic ? halo.before : std::min(halo.before, own.begin);
    inner_ = {before, before + own.size()};
    rows_ = inner_.end + (halo.periodic ? halo.after : std::min(halo.after, total - own.end));
    for (int64_t member = 0; member < group.size(); ++member) {
      const Share other = group.share(total, member);
      for (const HaloPiece& piece : halo_pieces(own, other, total, halo)) {
        outgoing_.push_back(piece.rows);
        messages_.sent[member] += piece.rows.size() * row_values(x, dim);
      }
      for (const HaloPiece& piece : halo_pieces(other, own, total, halo)) {
        const int64_t first = piece.place - own.begin + before;
        incoming_.push_back({first, first + piece.rows.size()});
        messages_.received[member] += piece.rows.size() * row_values(x, dim);
      }
    }
  }

  [[nodiscard]] Tensor widen(const Tensor& x) const {
    const Tensor wide = at::empty(resized(x.sizes(), dim_, rows_), x.options());
    rows_of(wide, inner_).copy_(x.movedim(dim_, 0));
    deliver(messages_, x, outgoing_, wide, incoming_,
            [](const Tensor& to, const Tensor& from) { to.copy_(from); });
    return wide;
  }

  [[nodiscard]] Tensor fold(const Tensor& wide) const {
    const Tensor x = wide.slice(dim_, inner_.begin, inner_.end).clone(at::MemoryFormat::Contiguous);
    deliver({messages_.group, messages_.received, messages_.sent}, wide, incoming_, x, outgoing_,
            [](const Tensor& to, const Tensor& from) { to.add_(from); });
    return x;
  }

 private:
  [[nodiscard]] Tensor rows_of(const Tensor& x, const Share& rows) const {
    return x.movedim(dim_, 0).slice(0, rows.begin, rows.end);
  }

  template <class Write>
  void deliver(const Messages& messages, const Tensor& from, const std::vector<Share>& sources,
               const Tensor& to, const std::vector<Share>& targets, const Write& write) const {
    std::vector<Tensor> parts{rows_of(from, {})};
    for (const Share& rows : sources) {
      parts.push_back(rows_of(from, rows));
    }
    const Tensor arrived = messages.exchange(at::cat(parts));
    int64_t first = 0;
    for (const Share& rows : targets) {
      const Tensor target = rows_of(to, rows);
      write(target, arrived.narrow(0, first, target.numel()).view(target.sizes()));
      first += target.numel();
    }
  }

  int64_t dim_;
  Messages messages_;
  int64_t rows_ = 0;
  Share inner_;
  std::vector<Share> outgoing_;
  std::vector<Share> incoming_;
};

}  // namespace

Tensor all_reduce(const Tensor& x, const ProcessGroup& group) {
  const auto sum = [=](const Tensor& own) {
    return group.communicator() == nullptr ? own.clone() : group.communicator()->sum(own);
  };
  return collective(x, {group, call_of("all_reduce", x, x.sizes()), sum, sum});
}

Tensor all_gather(const Tensor& x, int64_t dim, int64_t total, const ProcessGroup& group) {
  constexpr const char* kOp = "all_gather";
  dim = axis_of(kOp, x, dim);
  return collective(
      x, {group, call_of(kOp, x, whole_shape(kOp, x, dim, total, group), " along axis ", dim),
          [=](const Tensor& own) { return gather_shares(own, dim, total, group); },
          [=](const Tensor& all) { return sum_shares(all, dim, group); }});
}

Tensor reduce_scatter(const Tensor& x, int64_t dim, const ProcessGroup& group) {
  constexpr const char* kOp = "reduce_scatter";
  dim = axis_of(kOp, x, dim);
  const int64_t total = x.size(dim);
  return collective(x, {group, call_of(kOp, x, x.sizes(), " along axis ", dim),
                        [=](const Tensor& all) { return sum_shares(all, dim, group); },
                        [=](const Tensor& own) { return gather_shares(own, dim, total, group); }});
}

Tensor all_to_all(const Tensor& x, int64_t gather_dim, int64_t total, int64_t scatter_dim,
                  const ProcessGroup& group) {
  constexpr const char* kOp = "all_to_all";
  gather_dim = axis_of(kOp, x, gather_dim);
  scatter_dim = axis_of(kOp, x, scatter_dim);
  TORCH_CHECK(gather_dim != scatter_dim, kOp, ": gather_dim and scatter_dim are both ", gather_dim);
  const auto transpose = [&](int64_t from, int64_t rows, int64_t to) {
    return [group, from, rows, to](const Tensor& own) {
      return transpose_shares(own, from, rows, to, group);
    };
  };
  return collective(x, {group,
                        call_of(kOp, x, whole_shape(kOp, x, gather_dim, total, group),
                                " from axis ", gather_dim, " to axis ", scatter_dim),
                        transpose(gather_dim, total, scatter_dim),
                        transpose(scatter_dim, x.size(scatter_dim), gather_dim)});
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
  const auto routes = std::make_shared<const HaloRoutes>(x, dim, total, halo, group);
  return collective(x, {group,
                        call_of(kOp, x, shape, " along axis ", dim, " for ", halo.before, " and ",
                                halo.after, halo.periodic ? " periodic rows" : " rows"),
                        [=](const Tensor& own) { return routes->widen(own); },
                        [=](const Tensor& wide) { return routes->fold(wide); }});
}

// Each byte has another weight, so that neither a change of one nor an exchange of two cancels.
void check_same(const Tensor& x, const std::string& problem, const ProcessGroup& group) {
  if (group.communicator() == nullptr) {
    return;
  }
  const Tensor dense = at::empty({x.numel()}, x.options()).copy_(x.detach().flatten());
  const Tensor bytes = dense.view(at::kByte).to(at::kLong).add_(1);
  const Tensor weights = at::arange(bytes.numel(), bytes.options());
  weights.mul_(48'271).remainder_(2'147'483'647).mul_(2).add_(1);
  group.communicator()->check_equal(bytes.mul_(weights).sum(), problem);
}

}  // namespace offgrid::train

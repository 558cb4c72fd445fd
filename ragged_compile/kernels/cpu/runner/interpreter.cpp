// The ops that load and run a program. runner/native.py writes the code that `Reader` reads.
#include "merging.h"

namespace ragged {
namespace {

class Reader {
 public:
  Reader(std::vector<int64_t> code, c10::ArrayRef<IValue> constants)
      : code_(std::move(code)), constants_(constants) {}

  c10::intrusive_ptr<Program> program() {
    auto found = c10::make_intrusive<Program>();
    slot_count_ = found->slots = next();
    found->is_light = next() != 0;
    found->tensor_slots = slots();
    found->number_slots = slots();
    for (int64_t left = next(); left > 0; --left) found->instructions.push_back(instruction());
    for (int64_t left = next(); left > 0; --left) found->outputs.push_back(operand(any_));
    for (size_t i = 0; i < found->instructions.size(); ++i) {
      if (found->instructions[i].name == "ragged::_linear") found->linears.push_back(i);
    }
    return found;
  }

 private:
  enum { kSlot, kConstant, kList };

  int64_t next() { return code_.at(place_++); }
  const IValue& constant() { return constants_.at(next()); }

  int64_t slot() {
    const int64_t index = next();
    TORCH_CHECK_VALUE(0 <= index && index < slot_count_, "the program has no slot ", index);
    return index;
  }

  std::vector<int64_t> slots() {
    std::vector<int64_t> found(next());
    for (int64_t& index : found) index = slot();
    return found;
  }

  Instruction instruction() {
    Instruction found{
        .kind = Kind::Call, .name = constant().toStringRef(), .is_tracked = next() != 0};
    found.may_put_rows = found.name == "aten::index_put_";
    const bool is_call = found.name.find("::") != std::string::npos;
    if (!is_call) found.kind = Kind(std::ranges::find(kKindNames, found.name) - kKindNames);
    found.op = find_overload(is_call ? found.name : "ragged::_arithmetic");
    const c10::FunctionSchema& schema = found.op->schema();
    for (int64_t count = next(), i = 0; i < count; ++i) {
      found.arguments.push_back(operand(is_call ? schema.arguments().at(i).type() : any_));
    }
    found.results = slots();
    found.frees = slots();
    TORCH_CHECK_VALUE(found.results.size() == schema.returns().size() &&
                          (!is_call || found.arguments.size() == schema.arguments().size()),
                      "the program does not fit the schema of ", found.name);
    return found;
  }

  Operand operand(c10::TypePtr type) {
    if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
    Operand found{.wanted = type->kind()};
    const int64_t form = next();
    if (form == kSlot) {
      found.slot = slot();
    } else if (form == kConstant) {
      found.constant = converted(constant(), found.wanted);
    } else {
      found.item_type = found.wanted == c10::TypeKind::ListType ? type->containedType(0) : any_;
      for (int64_t left = next(); left > 0; --left) found.items.push_back(operand(found.item_type));
      const auto varies = [](const Operand& item) { return item.slot >= 0 || item.item_type; };
      if (std::ranges::none_of(found.items, varies)) return {.constant = found.read({})};
    }
    return found;
  }

  const std::vector<int64_t> code_;
  const c10::ArrayRef<IValue> constants_;
  const c10::TypePtr any_ = c10::AnyType::get();
  size_t place_ = 0;
  int64_t slot_count_ = 0;
};

void load_program(const c10::OperatorHandle&, Values* stack) {
  const auto [code, constants] = std::pair(stack->end()[-2], stack->back());
  torch::jit::drop(*stack, 2);
  stack->push_back(
      IValue::make_capsule(Reader(code.toIntVector(), constants.toListRef()).program()));
}

void run_program(const c10::OperatorHandle&, Values* call) {
  const c10::ArrayRef<IValue> given = torch::jit::last(*call, 5);
  const auto capsule = given[0].toCapsule();
  const auto* program = dynamic_cast<const Program*>(capsule.get());
  TORCH_CHECK_TYPE(program, "expected a program");
  Run run(*program, given[1], given[2]);
  run_linears_with_others(run, given[3].toInt(), given[4].toBool());
  torch::jit::drop(*call, 5);
  call->push_back(run.finish());
}

}  // namespace

// A call from Python releases the interpreter's lock, and gives an error the type that eager would.
TORCH_LIBRARY_FRAGMENT(ragged, library) {
  library.def("_load_program(int[] code, Any[] constants) -> Capsule",
              torch::CppFunction::makeFromBoxedFunction<&load_program>());
  library.def(
      "_run_program(Capsule program, Tensor[] tensors, Scalar[] numbers, int cores, bool is_main)"
      " -> Any[]",
      torch::CppFunction::makeFromBoxedFunction<&run_program>());
  library.def("_count_merged() -> int", [] { return merged_calls.load(); });
}

}  // namespace ragged

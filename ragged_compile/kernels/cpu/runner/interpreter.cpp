// Runs a program: boxed calls through torch's dispatcher, with no Python between them.
//
// runner/native.py writes the code that `Reader` reads. A loaded program never changes, and each
// run has its own slots, so threads may share one.
#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>

#include "put_rows.h"

namespace ragged {
namespace {

using c10::IValue;
using Values = std::vector<IValue>;

// The rest of the arithmetic, and whatever overflows or divides by zero, is left to Python.
enum class Kind {
  Call,
  Getitem,
  Add,
  Sub,
  Mul,
  Floordiv,
  Mod,
  Min,
  Max,
  Eq,
  Ne,
  Lt,
  Le,
  Gt,
  Ge,
  Rest
};
constexpr std::string_view kKindNames[] = {"",         "getitem", "add",     "sub",     "mul",
                                           "floordiv", "mod",     "sym_min", "sym_max", "eq",
                                           "ne",       "lt",      "le",      "gt",      "ge"};

// What Python's binding would make of a number that is given for a tensor or a float.
IValue converted(const IValue& value, c10::TypeKind wanted) {
  if (wanted == c10::TypeKind::TensorType && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (wanted == c10::TypeKind::FloatType && value.isScalar()) return value.toScalar().toDouble();
  return value;
}

struct Operand {
  int64_t slot = -1;
  IValue constant;
  c10::TypeKind wanted = c10::TypeKind::AnyType;
  // For a list that holds a slot:
  std::vector<Operand> items;
  c10::TypePtr item_type;

  IValue read(const Values& slots) const {
    if (slot >= 0) return converted(slots[slot], wanted);
    if (!item_type) return constant;
    c10::impl::GenericList list(item_type);
    list.reserve(items.size());
    for (const Operand& item : items) list.push_back(item.read(slots));
    return list;
  }
};

struct Instruction {
  Kind kind;
  std::optional<c10::OperatorHandle> op;
  std::string name;
  bool is_tracked, may_put_rows;
  std::vector<Operand> arguments;
  std::vector<int64_t> results, frees;
};

struct Program : torch::CustomClassHolder {
  int64_t slots;
  std::vector<int64_t> tensor_slots, number_slots;
  std::vector<Instruction> instructions;
  std::vector<Operand> outputs;
};

c10::OperatorHandle find_overload(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), name.c_str() + std::min(dot + 1, name.size()));
}

class Reader {
 public:
  Reader(std::vector<int64_t> code, c10::ArrayRef<IValue> constants)
      : code_(std::move(code)), constants_(constants) {}

  c10::intrusive_ptr<Program> program() {
    auto found = c10::make_intrusive<Program>();
    slot_count_ = found->slots = next();
    found->tensor_slots = slots();
    found->number_slots = slots();
    for (int64_t left = next(); left > 0; --left) found->instructions.push_back(instruction());
    for (int64_t left = next(); left > 0; --left) found->outputs.push_back(operand(any_));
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

// None where Python has to answer.
IValue integer_arithmetic(Kind kind, int64_t a, int64_t b) {
  int64_t result;
  switch (kind) {
    case Kind::Add:
      return __builtin_add_overflow(a, b, &result) ? IValue() : IValue(result);
    case Kind::Sub:
      return __builtin_sub_overflow(a, b, &result) ? IValue() : IValue(result);
    case Kind::Mul:
      return __builtin_mul_overflow(a, b, &result) ? IValue() : IValue(result);
    case Kind::Floordiv:
      return a < 0 || b <= 0 ? IValue() : IValue(a / b);
    case Kind::Mod:
      return a < 0 || b <= 0 ? IValue() : IValue(a % b);
    case Kind::Min:
      return std::min(a, b);
    case Kind::Max:
      return std::max(a, b);
    case Kind::Eq:
      return a == b;
    case Kind::Ne:
      return a != b;
    case Kind::Lt:
      return a < b;
    case Kind::Le:
      return a <= b;
    case Kind::Gt:
      return a > b;
    case Kind::Ge:
      return a >= b;
    default:
      return {};
  }
}

// Replaces the arguments on the stack with the results.
void execute(const Instruction& instruction, Values& stack) {
  if (instruction.may_put_rows && put_rows(stack)) return stack.resize(1);
  if (instruction.kind == Kind::Call) {
    std::optional<at::AutoDispatchBelowADInplaceOrView> untracked;
    if (!instruction.is_tracked) untracked.emplace();
    return instruction.op->callBoxed(stack);
  }
  IValue result;
  if (instruction.kind == Kind::Getitem) {
    const c10::ArrayRef<IValue> list = stack.at(0).toListRef();
    const int64_t index = stack.at(1).toInt();
    result = list.at(index < 0 ? index + list.size() : index);
  } else if (stack.size() == 2 && stack[0].isInt() && stack[1].isInt()) {
    result = integer_arithmetic(instruction.kind, stack[0].toInt(), stack[1].toInt());
  }
  if (!result.isNone() || instruction.kind == Kind::Getitem) {
    stack.resize(1);
    stack[0] = std::move(result);
    return;
  }
  c10::impl::GenericList operands(c10::AnyType::get());
  for (IValue& operand : stack) operands.push_back(std::move(operand));
  stack = {instruction.name, operands};
  instruction.op->callBoxed(stack);
}

void load_program(const c10::OperatorHandle&, Values* stack) {
  const auto [code, constants] = std::pair(stack->end()[-2], stack->back());
  torch::jit::drop(*stack, 2);
  stack->push_back(
      IValue::make_capsule(Reader(code.toIntVector(), constants.toListRef()).program()));
}

void place_inputs(const IValue& list, const std::vector<int64_t>& places, Values& slots) {
  const c10::ArrayRef<IValue> given = list.toListRef();
  TORCH_CHECK_TYPE(given.size() == places.size(), "the program takes other inputs");
  for (size_t i = 0; i < places.size(); ++i) slots[places[i]] = given[i];
}

void run_program(const c10::OperatorHandle&, Values* call) {
  const auto capsule = call->end()[-3].toCapsule();
  const auto* program = dynamic_cast<const Program*>(capsule.get());
  TORCH_CHECK_TYPE(program, "expected a program");
  Values slots(program->slots), stack;
  place_inputs(call->end()[-2], program->tensor_slots, slots);
  place_inputs(call->end()[-1], program->number_slots, slots);
  torch::jit::drop(*call, 3);

  for (const Instruction& instruction : program->instructions) {
    for (const Operand& argument : instruction.arguments) stack.push_back(argument.read(slots));
    execute(instruction, stack);
    for (size_t i = 0; i < stack.size(); ++i) slots[instruction.results[i]] = std::move(stack[i]);
    stack.clear();
    for (int64_t slot : instruction.frees) slots[slot] = IValue();
  }
  c10::impl::GenericList outputs(c10::AnyType::get());
  for (const Operand& output : program->outputs) outputs.push_back(output.read(slots));
  call->emplace_back(std::move(outputs));
}

}  // namespace

// A call from Python releases the interpreter's lock, and gives an error the type that eager would.
TORCH_LIBRARY_FRAGMENT(ragged, library) {
  library.def("_load_program(int[] code, Any[] constants) -> Capsule",
              torch::CppFunction::makeFromBoxedFunction<&load_program>());
  library.def("_run_program(Capsule program, Tensor[] tensors, Scalar[] numbers) -> Any[]",
              torch::CppFunction::makeFromBoxedFunction<&run_program>());
}

}  // namespace ragged

"""Fine-tune MiniLM to tell questions from statements, on real tokens only."""

import tempfile
from pathlib import Path

import transformers

from ragged_compile import hf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
hf.accelerate(model)

# The question marks are taken away, so the model has to go by the words.
sentences = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
data = [{**tokenizer(text.rstrip("?.!")), "label": int(text.endswith("?"))} for text in sentences]

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=5,
        per_device_train_batch_size=24,
        learning_rate=1e-4,
        logging_strategy="epoch",
        save_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()

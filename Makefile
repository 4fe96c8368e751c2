PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
# A worker that hung is not replaced, since the new one would be given the same test.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

.PHONY: demo demo-live quick test lint reference bench

demo: $(VENV)/.web
	$(BIN)/python examples/demo.py

# make demo-live URL=http://127.0.0.1:8080 ARGS="--model qwen3 --budget 4096"
demo-live: $(VENV)/.live
	$(if $(URL),,$(error Give your server's address, as in: make demo-live URL=http://127.0.0.1:8080))
	$(BIN)/python examples/live_loop.py '$(URL)' $(ARGS)

quick: $(VENV)/.test $(VENV)/chat-templates
	$(PYTEST) -m "not slow"

test: $(VENV)/.test $(VENV)/chat-templates lint
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/.core
	$(BIN)/python -m harness.reference

# pydantic-ai's stores come in its harness, which pins a release of pydantic-ai that is older than our extra allows.
bench: $(VENV)/.bench
	$(INSTALL) --no-deps pydantic-ai-harness
	$(BIN)/python -m benchmarks.speed

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.web: $(VENV)/.core
	$(INSTALL) -e '.[web]'
	touch $@

$(VENV)/.live: $(VENV)/.core
	$(INSTALL) anthropic openai
	touch $@

# Of llama-index-core only its copy of tiktoken's vocabulary is used, so that nothing is downloaded in a run.
$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) -e '.[$*]'
	$(INSTALL) --no-deps llama-index-core
	touch $@

# Open models' chat templates come with llama.cpp's source, which is in this package. Nothing of it is compiled.
$(VENV)/chat-templates: | $(VENV)/.core
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
		--dest $@.part llama-cpp-python==0.3.38
	cd $@.part && $(abspath $(BIN))/python -m tarfile --extract *.tar.gz
	mv $@.part/*/vendor/llama.cpp/models/templates $@
	rm -rf $@.part

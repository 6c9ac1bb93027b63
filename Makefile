VENV ?= .venv
BIN := $(VENV)/bin
PYTHON_VERSION := $(shell cat .python-version)

# uv finds or downloads the interpreter in .python-version. PYTHON, of any version, only installs uv.
PYTHON ?= python3
LOCAL_UV := .uv/bin/uv
ifeq ($(shell command -v uv),)
UV := $(LOCAL_UV)
UV_TARGET := $(LOCAL_UV)
else
UV := uv
endif

define install_project
	@$(BIN)/python --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' \
		|| $(UV) venv --clear --python $(PYTHON_VERSION) $(VENV)
	$(UV) pip install --python $(BIN)/python --constraints constraints.txt --editable '$(1)'
endef

.PHONY: demo test test-wheel lint lock

demo: $(VENV)/.installed
	$(BIN)/twin demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-wheel: | $(UV_TARGET)
	PATH="$$PATH:$(CURDIR)/.uv/bin" .ci/test-wheel

# Under --platform win32, mypy reports each POSIX-only name that is used without a guard.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform win32 -p twin
	$(BIN)/lint-imports

# A torch backend would pin a local version, such as +cpu, which PyPI does not have.
lock: | $(UV_TARGET)
	env -u UV_TORCH_BACKEND $(UV) pip compile pyproject.toml --quiet --upgrade --universal \
		--all-extras --python-version $(PYTHON_VERSION) --no-annotate \
		--custom-compile-command 'make lock' --output-file constraints.txt

# Outside the checkout, because pyenv's python3 fails here if .python-version is not installed.
$(LOCAL_UV):
	cd / && $(PYTHON) -m venv '$(CURDIR)/.uv'
	.uv/bin/python -m pip install uv

$(VENV)/.installed: pyproject.toml constraints.txt .python-version | $(UV_TARGET)
	$(call install_project,.)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt .python-version | $(UV_TARGET)
	$(call install_project,.[dev])
	touch $@ $(VENV)/.installed

.PHONY: test-image

test-image: $(VENV)/.dev ## Build the aggregator's image with buildah, and run a job through it
	$(BIN)/python -m pytest --capture=no docker/test_image.py

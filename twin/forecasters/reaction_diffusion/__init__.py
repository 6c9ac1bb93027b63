"""A mechanistic process model of tumour cell diffusion and proliferation."""

"""This package has what the callbacks for Lightning's and Transformers' trainers are built on."""

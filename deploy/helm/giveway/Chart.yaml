apiVersion: v2
name: giveway
description: A GPU scheduler that runs work by business value
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"

tiers:
  critical: {teams: [fraud]}
teams:
  fraud: {guarantee: 16, protected: 32}
  search: {guarantee: 24}
  research: {guarantee: 24, limit: 56}

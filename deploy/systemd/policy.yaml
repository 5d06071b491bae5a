# The policy of a shared machine. A change applies as soon as it is saved.
# Try one first with: giveway check FILE

# No team's jobs are protected until it is given a cap below.
team_defaults: {protected: 0}

# A user in no team is a team of their own, with no guarantee.
teams:
  # fraud: {groups: [fraud], guarantee: 4, protected: 4}
  # research: {groups: [research], guarantee: 4}

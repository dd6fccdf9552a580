"""Other people's training programs, each watched under the line that its authors document."""

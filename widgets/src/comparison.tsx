import { ComparisonApp } from "./comparison/ComparisonApp";
import { mount } from "./mount";
import "./styles/comparison.css";

export default mount(ComparisonApp);

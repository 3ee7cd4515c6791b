import { mount } from "./mount";
import { TraceApp } from "./trace/TraceApp";
import "./styles/experiments.css";

export default mount(TraceApp);
